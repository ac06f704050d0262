"""Units, their phases, their hooks and prefetch. docs/architecture.md says how the pieces fit."""
