"""Recipes: YAML files and overrides, merged, validated and bound to components."""
