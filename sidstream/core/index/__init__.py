"""The in-memory index. `Catalog` combines the item table, vector store, IVF index and one SID assigner per version."""
