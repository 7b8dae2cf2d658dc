"""LoRA adapters: from a file's matrices to the ops of any architecture's graph."""
