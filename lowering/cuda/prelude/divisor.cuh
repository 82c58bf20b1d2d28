// Division by a run-time constant, for dividends whose top bit is clear.
struct Divisor { UIndex multiplier, shift; };

DEVICE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }
DEVICE u64 multiply_high(u64 a, u64 b) { return __umul64hi(a, b); }
DEVICE Index divide(Index n, Divisor d) { return (multiply_high((UIndex)n, d.multiplier) + n) >> d.shift; }
