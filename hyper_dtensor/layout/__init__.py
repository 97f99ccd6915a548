"""Where the elements of a tensor live. Pure: no tensors and no process groups."""
