"""What only a real GPU can tell: whether its kernels are right, and how fast a Llama trains beside other libraries."""
