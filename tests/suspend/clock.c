/* Makes a process see what it would after the machine had slept for an hour, from when the file $WOKEN exists. */
#define _GNU_SOURCE
#include <stdlib.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

int clock_gettime(clockid_t clock, struct timespec *time) {
    int result = syscall(SYS_clock_gettime, clock, time);
    int runs_during_sleep = clock == CLOCK_BOOTTIME || clock == CLOCK_REALTIME;
    if (runs_during_sleep && access(getenv("WOKEN"), F_OK) == 0) {
        time->tv_sec += 3600;
    }
    return result;
}
