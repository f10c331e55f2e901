"""What helps to find a fault in the compiler: its errors, and dumps of its stages."""
