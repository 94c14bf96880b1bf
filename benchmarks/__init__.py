"""Side-by-side runs against peers. Only ratios within one run carry over to other machines."""
