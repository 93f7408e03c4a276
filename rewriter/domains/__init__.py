"""What values an expression can take, as far as that is known without reading a private row."""
