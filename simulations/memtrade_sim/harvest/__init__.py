"""The harvester beside other control laws, on modelled services."""
