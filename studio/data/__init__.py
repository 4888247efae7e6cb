"""Files become examples, and examples become tokens with a loss mask and an audit."""
