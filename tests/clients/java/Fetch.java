import java.net.Authenticator;
import java.net.PasswordAuthentication;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;

/** Prints the body of each URL. */
public final class Fetch {
    private Fetch() {}

    public static void main(String[] urls) throws Exception {
        var builder = HttpClient.newBuilder();
        // No system property carries a proxy's password.
        String userInfo = URI.create(System.getenv("CRAWLGATE_PROXY")).getUserInfo();
        if (userInfo != null) {
            String[] login = userInfo.split(":", 2);
            builder.authenticator(new Authenticator() {
                @Override
                protected PasswordAuthentication getPasswordAuthentication() {
                    // A site that asks must not get it.
                    return getRequestorType() == RequestorType.PROXY
                            ? new PasswordAuthentication(login[0], login[1].toCharArray())
                            : null;
                }
            });
        }
        var client = builder.build();
        for (String url : urls) {
            var request = HttpRequest.newBuilder(URI.create(url)).build();
            System.out.writeBytes(client.send(request, BodyHandlers.ofByteArray()).body());
        }
        System.out.flush();
    }
}
