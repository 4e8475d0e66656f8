"""The types of the requests and replies, as the API defines them."""
