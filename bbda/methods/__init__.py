"""The two methods, and what the default recipe adds to them."""
