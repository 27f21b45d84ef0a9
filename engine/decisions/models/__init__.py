"""What a model's own files say of its shape and its size."""
