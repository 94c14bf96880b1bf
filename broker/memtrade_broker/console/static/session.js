// The token lasts as long as the tab. There is no cookie, so no other site can ride on it.

const KEY = "memtrade.token";

export const savedToken = () => sessionStorage.getItem(KEY);
export const saveToken = (token) => sessionStorage.setItem(KEY, token);
export const forgetToken = () => sessionStorage.removeItem(KEY);

/** The token of a sign-in link, which leaves the address and the back button at once. */
export function takeLinkToken() {
  const token = new URLSearchParams(location.hash.slice(1)).get("token");
  if (token !== null) history.replaceState(null, "", location.pathname);
  return token;
}

/** With the path, in case a proxy serves the broker under one. */
export const brokerUrl = () => new URL(".", location.href).href.replace(/\/$/, "");
