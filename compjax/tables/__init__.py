"""Tables as users' programs read them."""
