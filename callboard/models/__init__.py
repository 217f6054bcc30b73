"""All that knows a model's wire: the table of APIs, requests, streams, retries and vendors' differences."""
