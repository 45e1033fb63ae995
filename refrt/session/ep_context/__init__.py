"""Models whose compiled partitions are saved as EPContext nodes."""
