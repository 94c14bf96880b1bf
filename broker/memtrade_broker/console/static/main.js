// Starts the console: signs in, then shows the view that the address names.

import { get, identify, tokenEvents } from "./api.js";
import { Page } from "./page.js";
import { resolve, sectionsFor } from "./routes.js";
import { forgetToken, savedToken, saveToken, takeLinkToken } from "./session.js";
import { shell } from "./shell.js";
import { closeDialogs } from "./ui/dialog.js";
import { patch } from "./ui/dom.js";
import { applySavedTheme } from "./ui/theme.js";
import { showSignIn } from "./views/sign-in.js";

const app = document.getElementById("app");
let me = null;
let page = null;

async function signIn(token) {
  if (!/^[!-~]+$/.test(token)) throw new Error("That is not a token. One starts with mt_.");
  const identity = await identify(token);
  if (!sectionsFor(identity.role).length) {
    throw new Error(`This ${identity.role} token is for machines. Use one of an account's own.`);
  }
  saveToken(token);
  me = { ...identity, accountName: (await get("/account")).name };
  patch(app);
  showPage();
}

function leave(message, token) {
  me = null;
  page?.close();
  closeDialogs();
  showSignIn(app, signIn, { message, token });
}

function signOut(message) {
  forgetToken();
  leave(message);
}

function showPage() {
  const { view, id, section } = resolve(me.role, location.hash);
  page?.close();
  closeDialogs();
  patch(app, shell(me, section, signOut));
  page = new Page(document.getElementById("page"), me, view, id);
}

async function start(linkToken) {
  me = null;
  page?.close();
  if (linkToken !== null) forgetToken();
  const token = linkToken ?? savedToken();
  // Over plain HTTP to another machine, the form first asks whether to send the token.
  if (!token || (linkToken && !window.isSecureContext)) return leave(null, token);
  try {
    await signIn(token);
  } catch (error) {
    // While the broker is down, the form keeps the token for another try.
    leave(error.message, error.status === 401 ? null : token);
  }
}

tokenEvents.addEventListener("refused", () =>
  signOut("Your token has been revoked. Ask the market's operator for another."),
);

window.addEventListener("hashchange", () => {
  const linkToken = takeLinkToken();
  if (linkToken !== null) {
    start(linkToken);
  } else if (me) {
    showPage();
    window.scrollTo(0, 0);
    document.getElementById("main").focus({ preventScroll: true });
  }
});

applySavedTheme();
start(takeLinkToken());
