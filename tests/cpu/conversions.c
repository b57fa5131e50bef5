/* Every 16-bit value and every rounding boundary. A long call takes F16C where there is one, and a call for a single
 * element never does, so each check makes both. */
#include "base/tensor.h"

#include <math.h>
#include <string.h>

#include <setjmp.h>
#include <stdarg.h>

#include <cmocka.h>

enum { HALVES = 1 << 16, SIGN = 0x8000, COPIES = 8 };

typedef struct format {
    gw_dtype dtype;
    int fraction_bits, bias;
    unsigned infinity;
} format;

static const format formats[] = {{GW_F16, 10, 15, 0x7c00}, {GW_BF16, 7, 127, 0x7f80}};

/* By the definition. Infinity's bits give the power of two that would come next. */
static double magnitude_of(format type, unsigned bits)
{
    int exponent = (int)(bits >> type.fraction_bits);
    unsigned one = 1U << type.fraction_bits, fraction = bits % one;
    return ldexp(exponent ? one + fraction : fraction, (exponent ? exponent : 1) - type.bias - type.fraction_bits);
}

static unsigned narrowed(format type, float value)
{
    float copies[COPIES];
    uint16_t alone, together[COPIES];
    for (int i = 0; i < COPIES; i++)
        copies[i] = value;
    gw_narrow(&alone, type.dtype, &value, 1);
    gw_narrow(together, type.dtype, copies, COPIES);
    for (int i = 0; i < COPIES; i++)
        assert_int_equal(together[i], alone);
    return alone;
}

static void expect_narrowed(format type, float magnitude, unsigned bits)
{
    assert_int_equal(narrowed(type, magnitude), bits);
    assert_int_equal(narrowed(type, -magnitude), bits | SIGN);
}

static void every_half_widens_exactly(void **state)
{
    (void)state;
    static uint16_t halves[HALVES];
    static float together[HALVES];
    for (unsigned bits = 0; bits < HALVES; bits++)
        halves[bits] = (uint16_t)bits;
    for (const format *type = formats; type < formats + GW_COUNT(formats); type++) {
        gw_widen(together, halves, type->dtype, HALVES);
        for (unsigned bits = 0; bits < HALVES; bits++) {
            float alone;
            gw_widen(&alone, &halves[bits], type->dtype, 1);
            assert_memory_equal(&alone, &together[bits], sizeof alone);
            assert_int_equal(signbit(alone) != 0, bits >= SIGN);
            unsigned magnitude = bits % SIGN;
            if (magnitude < type->infinity)
                assert_true(fabsf(alone) == magnitude_of(*type, magnitude));
            else
                assert_int_equal(fpclassify(alone), magnitude == type->infinity ? FP_INFINITE : FP_NAN);
        }
    }
}

static void narrowing_rounds_to_nearest_even(void **state)
{
    (void)state;
    for (const format *type = formats; type < formats + GW_COUNT(formats); type++) {
        for (unsigned bits = 0; bits < type->infinity; bits++) {
            float tie = (float)((magnitude_of(*type, bits) + magnitude_of(*type, bits + 1)) / 2);
            expect_narrowed(*type, (float)magnitude_of(*type, bits), bits);
            expect_narrowed(*type, nextafterf(tie, 0), bits);
            expect_narrowed(*type, tie, bits + bits % 2);
            expect_narrowed(*type, nextafterf(tie, INFINITY), bits + 1);
        }
        expect_narrowed(*type, 0x1p-149f, 0);
        expect_narrowed(*type, 0x1.fffffep127f, type->infinity);
        expect_narrowed(*type, INFINITY, type->infinity);
    }
}

static void nan_stays_nan_whatever_its_payload(void **state)
{
    (void)state;
    static const uint32_t patterns[] = {0x7f800001, 0x7fc00000, 0x7fffffff, 0xff800001, 0xffffffff};
    for (const format *type = formats; type < formats + GW_COUNT(formats); type++) {
        for (size_t i = 0; i < GW_COUNT(patterns); i++) {
            float value;
            memcpy(&value, &patterns[i], sizeof value);
            assert_true(narrowed(*type, value) % SIGN > type->infinity);
        }
    }
}

static void any_count_converts_at_an_odd_address(void **state)
{
    (void)state;
    enum { MOST = 19, UNTOUCHED = 0x5a };
    float values[MOST];
    for (int i = 0; i < MOST; i++)
        values[i] = (float)(i + 1);
    for (gw_dtype dtype = GW_F32; dtype <= GW_BF16; dtype++) {
        for (size_t count = 0; count <= MOST; count++) {
            _Alignas(float) unsigned char stored[sizeof values + 2];
            float back[MOST + 1] = {0};
            memset(stored, UNTOUCHED, sizeof stored);
            gw_narrow(stored + 1, dtype, values, count);
            gw_widen(back, stored + 1, dtype, count);
            assert_memory_equal(back, values, count * sizeof(float));
            assert_true(back[count] == 0);
            assert_int_equal(stored[0], UNTOUCHED);
            assert_int_equal(stored[1 + count * (size_t)gw_dtype_size(dtype)], UNTOUCHED);
        }
    }
}

static float e4m3_value(int byte)
{
    return byte < 8 ? ldexpf((float)byte, -9) : ldexpf((float)(8 + byte % 8), byte / 8 - 10);
}

static void assert_narrows_to_e4m3(float value, int byte)
{
    enum { COUNT = 2 * COPIES + 1 };
    float values[COUNT], back[COUNT];
    uint8_t bytes[COUNT];
    for (int i = 0; i < COUNT; i++)
        values[i] = i % 2 ? -value : value;
    gw_narrow(bytes, GW_E4M3, values, COUNT);
    gw_widen(back, bytes, GW_E4M3, COUNT);
    for (int i = 0; i < COUNT; i++) {
        assert_int_equal(bytes[i], i % 2 && !isnan(value) ? byte | 0x80 : byte);
        assert_true(isnan(value) ? isnan(back[i]) : back[i] == copysignf(e4m3_value(byte), values[i]));
    }
}

static void e4m3_rounds_to_nearest_even_and_saturates(void **state)
{
    (void)state;
    enum { LARGEST = 0x7e };
    for (int byte = 0; byte < LARGEST; byte++) {
        const float tie = (e4m3_value(byte) + e4m3_value(byte + 1)) / 2;
        assert_narrows_to_e4m3(e4m3_value(byte), byte);
        assert_narrows_to_e4m3(nextafterf(tie, 0), byte);
        assert_narrows_to_e4m3(tie, byte + byte % 2);
        assert_narrows_to_e4m3(nextafterf(tie, INFINITY), byte + 1);
    }
    const float beyond[] = {448, 464, 465, 1000, INFINITY};
    for (size_t i = 0; i < GW_COUNT(beyond); i++)
        assert_narrows_to_e4m3(beyond[i], LARGEST);
    assert_narrows_to_e4m3(NAN, LARGEST + 1);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_half_widens_exactly),
        cmocka_unit_test(narrowing_rounds_to_nearest_even),
        cmocka_unit_test(nan_stays_nan_whatever_its_payload),
        cmocka_unit_test(e4m3_rounds_to_nearest_even_and_saturates),
        cmocka_unit_test(any_count_converts_at_an_odd_address),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
