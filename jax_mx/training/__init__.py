"""What only training needs: preset recipes, and the adapters for Flax."""
