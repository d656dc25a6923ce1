"""What is to be verified: ops, the declarations of kernels, and where kernels are found."""
