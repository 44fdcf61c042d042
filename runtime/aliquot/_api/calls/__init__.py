"""Remote functions, actor classes and handles."""
