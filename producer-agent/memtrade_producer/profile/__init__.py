"""`memtrade producer profile`: how much memory is idle, found without reclaiming any."""
