"""`mode="max-autotune"`: chooses each kernel's plan by timing its first few candidates on scratch data."""
