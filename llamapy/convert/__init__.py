from .dtypes import encode, matrix_of

__all__ = ["encode", "matrix_of"]
