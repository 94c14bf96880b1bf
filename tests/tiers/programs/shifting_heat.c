/* shifting_heat SIZE_MIB HOT_MIB [NODE]: fills SIZE, on that NUMA node if one is named, and keeps
 * reading the last HOT of it. SIGUSR1 moves the heat to the first HOT, and SIGUSR2 prints how many
 * of those pages are on node 0. On SIGTERM it checks every page. */
#include <linux/mempolicy.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#define PAGE_WORDS (4096 / sizeof(size_t))

static volatile sig_atomic_t shifted, asked, stopping;

static void on_signal(int number)
{
	*(number == SIGUSR1 ? &shifted : number == SIGUSR2 ? &asked : &stopping) = 1;
}

static int is_intact(const volatile size_t *memory, size_t first, size_t pages)
{
	for (size_t page = first; page < first + pages; page++)
		if (memory[page * PAGE_WORDS] != page + 1)
			return 0;
	return 1;
}

static size_t pages_on_node_0(size_t *memory, size_t pages)
{
	size_t found = 0;

	for (size_t page = 0; page < pages; page++) {
		void *address = memory + page * PAGE_WORDS;
		int node = -1;

		syscall(SYS_move_pages, 0, 1, &address, NULL, &node, 0);
		found += node == 0;
	}
	return found;
}

/* An emulator's TLB can hold the whole hot part, which would then never be marked as used. */
static void flush_tlb(void)
{
	size_t length = 64 * 4096;

	munmap(mmap(NULL, length, PROT_READ | PROT_WRITE,
		    MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0), length);
}

int main(int argc, char **argv)
{
	if (argc < 3)
		return 2;
	size_t pages = atol(argv[1]) * 256, hot_pages = atol(argv[2]) * 256;
	size_t *memory = mmap(NULL, pages * 4096, PROT_READ | PROT_WRITE,
			      MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	unsigned long nodes = argc > 3 ? 1ul << atoi(argv[3]) : 0;

	if (memory == MAP_FAILED)
		return 2;
	if (nodes && syscall(SYS_mbind, memory, pages * 4096, MPOL_BIND, &nodes, 64, 0))
		return 2;
	madvise(memory, pages * 4096, MADV_NOHUGEPAGE);
	signal(SIGUSR1, on_signal);
	signal(SIGUSR2, on_signal);
	signal(SIGTERM, on_signal);
	setlinebuf(stdout);
	for (size_t page = 0; page < pages; page++)
		memory[page * PAGE_WORDS] = page + 1;
	puts("ready");
	/* The kernel looks for hot pages only while a task uses the processor, so this never rests. */
	while (!stopping && is_intact(memory, shifted ? 0 : pages - hot_pages, hot_pages)) {
		flush_tlb();
		if (!hot_pages)
			usleep(100000);
		if (asked) {
			asked = 0;
			printf("%zu\n", pages_on_node_0(memory, hot_pages));
		}
	}
	if (!is_intact(memory, 0, pages))
		return 1;
	puts("intact");
	return 0;
}
