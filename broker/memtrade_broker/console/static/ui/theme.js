// The system's light or dark theme, unless this browser has chosen the other.

const KEY = "memtrade.theme";

export function applySavedTheme() {
  document.documentElement.dataset.theme = localStorage.getItem(KEY) ?? "system";
}

export function switchTheme() {
  const other = matchMedia("(prefers-color-scheme: dark)").matches ? "light" : "dark";
  if (localStorage.getItem(KEY) === other) localStorage.removeItem(KEY);
  else localStorage.setItem(KEY, other);
  applySavedTheme();
}
