"""The only code that imports Ray. Import `startup` first: it sets what Ray reads on import."""
