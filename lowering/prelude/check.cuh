// A device-side assertion, as torch raises for a bad index.
DEVICE void check_index(bool is_in_range) {
  if (!is_in_range) __assertfail("index out of range", "fuser", 0, "gather", 1);
}
