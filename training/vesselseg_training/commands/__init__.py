"""The subcommands that need PyTorch."""
