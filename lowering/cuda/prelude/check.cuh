// A device-side assertion, as torch raises for a bad index.
DEVICE void check_index(bool is_in_range, const char* file = "fuser", int line = 0) {
  if (!is_in_range) __assertfail("index out of range", file, line, "gather", 1);
}
