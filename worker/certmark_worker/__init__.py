"""The process that claims shards and runs the core on them."""

# For a worker's environment, since PyTorch reads it on import. Otherwise PyTorch hands some CUDA
# operators, such as a batch of outer products, to Triton, which needs a C compiler.
TORCH_ENVIRONMENT = {"TORCH_DISABLE_NATIVE_JIT": "1"}
