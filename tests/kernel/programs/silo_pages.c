/*
 * Pages whose every word follows from their index and version, so that a stale, misplaced or
 * torn page is noticed. Exits with 1 at the first wrong word.
 *
 *   silo_pages hold MIB                 fill; on each SIGUSR1 check all, in scattered order
 *   silo_pages churn MIB                check, rewrite, free and page out memory until SIGUSR1
 *   silo_pages churn MIB DEVICE         the same by direct I/O, with discards and flushes
 */
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/fs.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#define PAGE_BYTES 4096UL
#define PAGE_WORDS (PAGE_BYTES / sizeof(uint64_t))
#define HUGE_PAGES 512UL
#define HUGE_BYTES (HUGE_PAGES * PAGE_BYTES)
#define THREADS 4
#define SCATTER_PRIME 1000003UL

static size_t page_count;
static uint32_t *versions;
static char *memory;
static int device = -1;
static atomic_bool stopping;
static atomic_ulong checked_pages;

static uint64_t first_word(size_t index)
{
	return ((uint64_t)index << 32 | versions[index]) * 0x9e3779b97f4a7c15;
}

static void fill(char *buffer, size_t first, size_t count)
{
	for (size_t index = first; index < first + count; index++, buffer += PAGE_BYTES) {
		versions[index]++;
		uint64_t word = first_word(index);
		for (size_t i = 0; i < PAGE_WORDS; i++)
			((uint64_t *)buffer)[i] = word + i;
	}
}

static void check(const char *buffer, size_t first, size_t count)
{
	for (size_t index = first; index < first + count; index++, buffer += PAGE_BYTES) {
		uint64_t word = first_word(index);
		for (size_t i = 0; i < PAGE_WORDS; i++)
			if (((const uint64_t *)buffer)[i] != word + i)
				errx(1, "page %zu is wrong at word %zu", index, i);
	}
	checked_pages += count;
}

static char *map_aligned(size_t bytes)
{
	char *start = mmap(NULL, bytes + HUGE_BYTES, PROT_READ | PROT_WRITE,
			   MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	if (start == MAP_FAILED)
		err(2, "mmap");
	return start + -(uintptr_t)start % HUGE_BYTES;
}

static void write_device(char *buffer, size_t first, size_t count)
{
	ssize_t bytes = count * PAGE_BYTES;

	fill(buffer, first, count);
	if (pwrite(device, buffer, bytes, first * PAGE_BYTES) != bytes)
		err(2, "write");
}

static void check_device(char *buffer, size_t first, size_t count)
{
	ssize_t bytes = count * PAGE_BYTES;

	if (pread(device, buffer, bytes, first * PAGE_BYTES) != bytes)
		err(2, "read");
	check(buffer, first, count);
}

static void step_device(char *buffer, size_t first, size_t count, int percentile)
{
	uint64_t range[] = { first * PAGE_BYTES, count * PAGE_BYTES };

	if (percentile < 55) {
		check_device(buffer, first, count);
		return;
	}
	if (percentile < 60 && ioctl(device, BLKDISCARD, range))
		err(2, "discard");
	write_device(buffer, first, count);
	if (percentile == 99 && fsync(device))
		err(2, "flush");
}

static void step_memory(size_t first, size_t count, int percentile)
{
	char *start = memory + first * PAGE_BYTES;

	if (percentile < 10)
		madvise(start, count * PAGE_BYTES, MADV_DONTNEED);
	else
		check(start, first, count);
	if (percentile < 50)
		fill(start, first, count);
	if (percentile % 2)
		madvise(start, count * PAGE_BYTES, MADV_PAGEOUT);
}

static void *churn(void *argument)
{
	unsigned seed = (uintptr_t)argument;
	size_t share = page_count / THREADS, base = seed * share;
	/* Off by a sector, so that each page of a direct transfer spans two segments. */
	char *buffer = map_aligned(2 * HUGE_BYTES) + seed % 2 * 512;

	while (!stopping) {
		size_t most = rand_r(&seed) % 32 ? 8 : HUGE_PAGES;
		size_t count = 1 + rand_r(&seed) % most;
		size_t first = base + rand_r(&seed) % (share - count + 1);
		if (device >= 0)
			step_device(buffer, first, count, rand_r(&seed) % 100);
		else
			step_memory(first, count, rand_r(&seed) % 100);
	}
	return NULL;
}

static void run_churn(const sigset_t *signals)
{
	pthread_t threads[THREADS];

	for (uintptr_t i = 0; i < THREADS; i++)
		if (pthread_create(&threads[i], NULL, churn, (void *)i))
			errx(2, "cannot start a thread");
	sigwaitinfo(signals, NULL);
	stopping = 1;
	for (int i = 0; i < THREADS; i++)
		pthread_join(threads[i], NULL);

	if (device < 0)
		check(memory, 0, page_count);
	for (size_t first = 0; device >= 0 && first < page_count; first += HUGE_PAGES)
		check_device(memory, first, HUGE_PAGES);
	printf("intact %lu\n", checked_pages);
}

static double now_seconds(void)
{
	struct timespec now;

	clock_gettime(CLOCK_MONOTONIC, &now);
	return now.tv_sec + now.tv_nsec / 1e9;
}

static void run_hold(const sigset_t *signals)
{
	while (sigwaitinfo(signals, NULL) > 0) {
		double start = now_seconds();
		for (size_t i = 0; i < page_count; i++) {
			size_t index = i * SCATTER_PRIME % page_count;
			check(memory + index * PAGE_BYTES, index, 1);
		}
		printf("intact %.2f\n", now_seconds() - start);
	}
}

int main(int argc, char **argv)
{
	sigset_t signals;

	if (argc < 3)
		errx(2, "usage: silo_pages hold|churn MIB [DEVICE]");
	int holding = !strcmp(argv[1], "hold");
	page_count = (strtoul(argv[2], NULL, 10) << 20) / PAGE_BYTES;
	versions = calloc(page_count, sizeof(*versions));
	memory = map_aligned(page_count * PAGE_BYTES);
	madvise(memory, page_count * PAGE_BYTES, holding ? MADV_NOHUGEPAGE : MADV_HUGEPAGE);
	if (argc > 3 && (device = open(argv[3], O_RDWR | O_DIRECT)) < 0)
		err(2, "%s", argv[3]);

	sigemptyset(&signals);
	sigaddset(&signals, SIGUSR1);
	sigprocmask(SIG_BLOCK, &signals, NULL);
	setlinebuf(stdout);

	if (device < 0)
		fill(memory, 0, page_count);
	for (size_t first = 0; device >= 0 && first < page_count; first += HUGE_PAGES)
		write_device(memory, first, HUGE_PAGES);
	puts("ready");
	if (holding)
		run_hold(&signals);
	else
		run_churn(&signals);
}
