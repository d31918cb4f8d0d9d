"""From the files that people have to rows that a trainer can use."""
