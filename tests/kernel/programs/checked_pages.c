/* Usage: checked_pages MIB. Each SIGUSR1 starts a pass. The first fills that much memory and notes
 * each page's checksum; the others check every page and rewrite a third. SIGTERM exits with 42. */
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

#define PAGE_WORDS 512
#define RUN_PAGES 32
/* A prime, so that stepping by it visits every run once. */
#define RUN_STEP 7919

static uint64_t checksum(const uint64_t *page)
{
	uint64_t sum = 0;

	for (int word = 0; word < PAGE_WORDS; word++)
		sum = ((sum << 7 | sum >> 57) ^ page[word]) * 0x100000001b3;
	return sum;
}

/* Every other page compresses, and no content ever repeats. */
static uint64_t fill(uint64_t *page, size_t number)
{
	static uint64_t state = 88172645463325252;

	for (int word = 0; word < PAGE_WORDS; word++) {
		if (number % 2 || word % 8 == 0) {
			state ^= state << 13;
			state ^= state >> 7;
			state ^= state << 17;
		}
		page[word] = state;
	}
	return checksum(page);
}

int main(int argc, char **argv)
{
	size_t bytes = (argc > 1 ? atol(argv[1]) : 16) << 20;
	size_t pages = bytes / 8 / PAGE_WORDS, runs = pages / RUN_PAGES;
	uint64_t *sums = calloc(pages, sizeof(*sums));
	uint64_t *memory =
		mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
	sigset_t orders;

	if (!sums || memory == MAP_FAILED)
		return 2;
	sigemptyset(&orders);
	sigaddset(&orders, SIGUSR1);
	sigaddset(&orders, SIGTERM);
	sigprocmask(SIG_BLOCK, &orders, NULL);
	setvbuf(stdout, NULL, _IOLBF, 0);
	puts("ready");

	for (unsigned int pass = 1;; pass++) {
		int order;

		sigwait(&orders, &order);
		if (order == SIGTERM)
			return 42;
		for (size_t step = 0; step < pages; step++) {
			size_t page = step / RUN_PAGES * RUN_STEP % runs * RUN_PAGES + step % RUN_PAGES;

			if (pass > 1 && checksum(memory + page * PAGE_WORDS) != sums[page]) {
				printf("page %zu is wrong\n", page);
				return 1;
			}
			if (pass == 1 || (page + pass) % 3 == 0)
				sums[page] = fill(memory + page * PAGE_WORDS, page);
		}
		printf("pass %u is intact\n", pass);
	}
}
