"""The code that runs in fork servers, keepers and starting workers. It imports little."""
