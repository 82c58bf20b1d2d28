// A device-side assertion, as torch raises for a bad index.
DEVICE void check_index(bool is_in_range, const char* file = "fuser", int line = 0) {
  if (is_in_range) return;
  __assertfail("index out of range", file, line, "gather", 1);
  __trap();  // The compiler would otherwise keep all live values safe across that call.
}
// With a call anywhere in a kernel, ptxas makes each wgmma wait for the one before it.
DEVICE void trap_unless(bool is_in_range) {
  if (!is_in_range) asm volatile("trap;");
}
