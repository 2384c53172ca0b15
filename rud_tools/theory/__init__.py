"""The paper's three theorems."""
