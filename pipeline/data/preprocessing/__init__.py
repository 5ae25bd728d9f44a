"""From drawn rows, through hooks, to cached samples."""
