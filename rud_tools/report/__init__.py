"""From run directories to groups, statistics, tables, figures and the paper's claims."""
