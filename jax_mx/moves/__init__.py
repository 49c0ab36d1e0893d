"""The one implementation of each move of an `MXArray`. Moves copy bits and never round.

`MXArray`'s methods, `mx.ops`, `quantized` and the products all come here. Each function takes the
name of the operation that the user called, and arrays that are already checked.
"""
