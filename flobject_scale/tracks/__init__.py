"""Following each thing that moves through its shot."""
