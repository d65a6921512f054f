"""Compiled primitives: int8 quantization and dot products, float16, the hash table, and all LLVM IR."""
