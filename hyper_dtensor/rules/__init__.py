"""What each op allows: the row notation, the table and the coded rules. Pure."""
