/* Usage: ballast PID MIB. Locks the machine's memory until the kernel has left that process only
 * so much, and then waits. */
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

#define STEP_BYTES (1L << 20)

int main(int argc, char **argv)
{
	char text[128];
	long resident_pages;
	int statm;

	if (argc != 3 || mlockall(MCL_CURRENT | MCL_FUTURE))
		return 2;
	snprintf(text, sizeof(text), "/proc/%s/statm", argv[1]);
	statm = open(text, O_RDONLY);
	do {
		void *more = mmap(NULL, STEP_BYTES, PROT_READ | PROT_WRITE,
				  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

		if (more == MAP_FAILED || pread(statm, text, sizeof(text) - 1, 0) <= 0 ||
		    sscanf(text, "%*d %ld", &resident_pages) != 1)
			return 2;
	} while (resident_pages * getpagesize() > atol(argv[2]) << 20);
	puts("locked");
	fflush(stdout);
	pause();
}
