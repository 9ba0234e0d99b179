"""The commands `try` and `test`. Each rewrites a pipeline's stages, and runs the one engine on a scratch store."""
