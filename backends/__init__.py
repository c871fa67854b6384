"""Stores of bytes. `connect.open_backend` is the way in, and `contract` says what each must do."""
