import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse.BodyHandlers;

/** Prints the body of each URL. */
public final class Fetch {
    private Fetch() {}

    public static void main(String[] urls) throws Exception {
        var client = HttpClient.newHttpClient();
        for (String url : urls) {
            var request = HttpRequest.newBuilder(URI.create(url)).build();
            System.out.writeBytes(client.send(request, BodyHandlers.ofByteArray()).body());
        }
        System.out.flush();
    }
}
