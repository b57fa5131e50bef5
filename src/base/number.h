#pragma once

/* With a decimal point, whatever locale the program has set. NaN unless the whole text is a number. */
double gw_number_in(const char *text);
