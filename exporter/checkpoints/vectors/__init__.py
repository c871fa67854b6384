"""Tables of vectors. Each format finds its sheets, `choice` picks the key and the vector, and `table` reads them."""
