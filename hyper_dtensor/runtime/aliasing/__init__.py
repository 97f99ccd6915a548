"""One device's aliasing: views that are copies, storage ops, and operands that overlap."""
