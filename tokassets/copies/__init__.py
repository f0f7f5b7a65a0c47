"""Near copies: their signatures, the clusters that they form, and which of them stay."""
