"""Sources: finds corpora, cuts them into pieces, and reads their rows as documents."""
