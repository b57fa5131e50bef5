/* Nine significant digits place a number within 5e-9 of its size, and a float's neighbours are at least 6e-8 away.
 * That margin dwarfs a double's rounding, so one multiplication finds the digits. */
#include "decimal.h"

#include <endian.h>
#include <math.h>
#include <string.h>

enum { DIGITS = 9, LOWEST_POWER = -45 };

static double power_of_ten(int exponent)
{
    static const double powers[] = {
        1e-45, 1e-44, 1e-43, 1e-42, 1e-41, 1e-40, 1e-39, 1e-38, 1e-37, 1e-36, 1e-35, 1e-34, 1e-33, 1e-32, 1e-31,
        1e-30, 1e-29, 1e-28, 1e-27, 1e-26, 1e-25, 1e-24, 1e-23, 1e-22, 1e-21, 1e-20, 1e-19, 1e-18, 1e-17, 1e-16,
        1e-15, 1e-14, 1e-13, 1e-12, 1e-11, 1e-10, 1e-9,  1e-8,  1e-7,  1e-6,  1e-5,  1e-4,  1e-3,  1e-2,  1e-1,
        1e0,   1e1,   1e2,   1e3,   1e4,   1e5,   1e6,   1e7,   1e8,   1e9,   1e10,  1e11,  1e12,  1e13,  1e14,
        1e15,  1e16,  1e17,  1e18,  1e19,  1e20,  1e21,  1e22,  1e23,  1e24,  1e25,  1e26,  1e27,  1e28,  1e29,
        1e30,  1e31,  1e32,  1e33,  1e34,  1e35,  1e36,  1e37,  1e38,  1e39,  1e40,  1e41,  1e42,  1e43,  1e44,
        1e45,  1e46,  1e47,  1e48,  1e49,  1e50,  1e51,  1e52,  1e53,  1e54};
    return powers[exponent - LOWEST_POWER];
}

char *decimal_integer(char *out, int32_t value)
{
    uint32_t rest = value < 0 ? 0U - (uint32_t)value : (uint32_t)value;
    if (value < 0)
        *out++ = '-';
    char *end = out + 1;
    for (uint32_t higher = rest / 10; higher; higher /= 10)
        end++;
    for (char *digit = end; digit > out; rest /= 10)
        *--digit = (char)('0' + rest % 10);
    return end;
}

/* floor(log10(magnitude)), from the binary exponent and one comparison. */
static int decimal_exponent(double magnitude)
{
    enum { LOG10_OF_2_IN_4096THS = 1233, BIAS = 64 };
    uint64_t bits;
    memcpy(&bits, &magnitude, sizeof bits);
    int binary = (int)(bits >> 52) - 1023;
    int estimate = (binary * LOG10_OF_2_IN_4096THS + BIAS * 4096) / 4096 - BIAS;
    return estimate + (magnitude >= power_of_ten(estimate + 1));
}

/* Writes all nine digits, and returns how many remain without trailing zeros. The last eight are split in one
 * register, into halves, quarters and bytes, dividing each lane by a multiplication and a shift. */
static int write_digits(char *out, uint32_t number)
{
    uint32_t rest = number % 100000000;
    uint64_t halves = rest / 10000 | (uint64_t)(rest % 10000) << 32;
    uint64_t hundreds = (halves * 10486 >> 20) & 0x0000007F0000007F;
    uint64_t quarters = hundreds | (halves - 100 * hundreds) << 16;
    uint64_t tens = (quarters * 103 >> 10) & 0x000F000F000F000F;
    uint64_t bytes = tens | (quarters - 10 * tens) << 8;
    uint64_t text = htole64(bytes | 0x3030303030303030);
    out[0] = (char)('0' + number / 100000000);
    memcpy(out + 1, &text, sizeof text);
    return bytes ? DIGITS - __builtin_clzll(bytes) / 8 : 1;
}

char *decimal_float(char *out, float value)
{
    *out = '-';
    out += signbit(value) != 0;
    double magnitude = fabs((double)value);
    if (magnitude == 0)
        return stpcpy(out, "0.0");
    int exponent = decimal_exponent(magnitude);
    uint32_t digits = (uint32_t)((int64_t)(2 * magnitude * power_of_ten(DIGITS - 1 - exponent) + 1) / 2);
    if (digits == 1000000000) {
        digits /= 10;
        exponent++;
    }
    if (exponent < 0 && exponent >= -5) {
        static const char zeros[] = {'0', '.', '0', '0', '0', '0'};
        memcpy(out, zeros, sizeof zeros);
        out += 1 - exponent;
        return out + write_digits(out, digits);
    }
    bool plain = exponent >= 0 && exponent < DIGITS - 1;
    int before_point = plain ? exponent + 1 : 1;
    int count = write_digits(out + 1, digits);
    memmove(out, out + 1, (size_t)before_point);
    out[before_point] = '.';
    out += 1 + gw_max(count, before_point + 1);
    if (plain)
        return out;
    *out++ = 'e';
    return decimal_integer(out, exponent);
}
